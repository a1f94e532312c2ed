"""Every name of torch's that is private, or that some supported release lacks.

Nothing else in the package uses one. Each has a way round it here, which may be slower, apart from
those that every tensor subclass is built from.
"""
