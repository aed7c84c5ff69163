"""The subcommands of `rollbook`. Each imports what is heavy only when it runs."""
