"""The daemon: messages in, one transaction a round, replies and decisions out."""
