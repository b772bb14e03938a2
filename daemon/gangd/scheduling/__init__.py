"""The cycle: actions are its mechanism, and plugins its policy.

A cycle is a function of the cluster, the config and the time. What is kept between cycles only
saves work, so a restarted daemon decides as one that never stopped.
"""
