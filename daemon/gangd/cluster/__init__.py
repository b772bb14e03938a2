"""The cluster's state, as a fold of the log's records.

Nothing here does I/O, reads a clock or knows a scheduling policy. `fold.apply` is the only
writer; everything else reads. Objects point at each other freely, and `checkpoint` flattens them.
"""
