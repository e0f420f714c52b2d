"""What runs in a test's child process. It imports little, so that the child starts quickly."""

import resource

from deploy import bulk


def run_with_limit(kind, soft, hard, options):
    """Returns the soft limit that the job left."""
    resource.setrlimit(kind, (soft, hard))
    bulk.run(**options)
    return resource.getrlimit(kind)[0]
