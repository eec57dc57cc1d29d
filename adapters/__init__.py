"""The outside clock: command line, kernels, providers, importers, exporters and frameworks."""
