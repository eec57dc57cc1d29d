"""The rules: what may happen in a session, and which events record it.

Theory of operation
===================

A session is a list of events, and nothing else about it is stored. What is true now (which agents exist, whose mail is
unread, what has been spent) is the *state*. It comes from *folding* the events in order, one at a time. The folds are
in `rlmlog.projections`; they decide nothing.

All decisions are made here. A *rule* is a generator. It is given the state and a request, such as "spawn this child",
and either raises a refusal or yields the events that carry the request out. It never changes the state, and has no
I/O, clock or randomness. So the live runtime, an embedding program, an importer and the crash simulator can all run
the same rules, and a test needs no more than a state and a loop.

The journal (`rlmlog.runtime.log.journal`) runs a rule like this:

    for event in rule:
        event.seq = state.seq + 1
        fold(state, event)          # before the rule goes on
    write them all as one commit

Three things follow.

- A rule sees its own effects. After `yield Spawned(...)` the child is in the state, and the event has its seq, to
  which the next event can refer. One rule uses another with `yield from`.
- A rule must raise every refusal before its first yield. A fold cannot be undone, so a later error closes the session
  until it is opened again.
- A commit is whole or absent, also after a crash. What must never be seen apart is therefore yielded by one rule: a
  spawn and its task, a child's call and its attribution to the parent, a run's end and its notice.

An agent's life
---------------

An agent works in *runs*. The words between the arrows are its statuses.

    spawn, or mail --> queued --> running <--> waiting (for its children)
         ^                           |
         |                           v
         +------------- done, failed or cancelled --> deleted

`admission` decides a spawn, within `budgets` and `capabilities`. `messaging` puts mail in an inbox, and starts a new
run if the receiver is at rest. `lifecycle` moves an agent between statuses. `endings` ends a run and sends the parent
exactly one notice. `accounting` puts each call of a child on the bill of the parent's message that caused it.
`compaction` shortens a context. `recovery` closes whatever a dead writer left open, and runs nothing again.
`approvals` ends each wait for a yes or no, and `commands` has what the operator can ask for.

Those rules may say no. What another program has already done can only be written down, so importers and framework
adapters use the parts that refuse nothing: `recording.spawn`, in which `admission` too ends once its checks pass, and
`lifecycle.put_to_work`, which restarts even an agent that has failed.
"""
