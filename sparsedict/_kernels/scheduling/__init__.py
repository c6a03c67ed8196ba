"""Work stealing between the threads of a coder, and assembly of their codes."""
