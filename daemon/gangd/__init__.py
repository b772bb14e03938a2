"""A gang scheduler for clusters without Kubernetes."""

VERSION = "0.1.0"
