//! The command line: runc's commands, and our own.
