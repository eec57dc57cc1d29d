"""One function for each thing that a user can do. Python, the command line and the other doors call these.

to                  start at                                    which rests on
run and steer       running, handle, steering, submitting       run_setup, workspaces, approving, functions, answers
bring logs in       importing, watching                         `adapters/importers`
ask of a store      listing, spend, overview, searching         spend_query, following, search_index
look at a session   explaining, requests, exporting, viewing    open_views, session_file
vouch and correct   sealing, repricing, copying                 agent_files
erase               secrets, redacting, pruning, removing       secret_scanner
"""
