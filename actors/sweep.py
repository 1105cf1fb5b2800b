"""`extractlab sweep` as a job on a Ray cluster. It takes the same arguments: see docs/clusters.md.

ray submit cluster.yaml actors/sweep.py -- tune/small.yaml --out runs/small
ray job submit --working-dir . -- python actors/sweep.py tune/small.yaml --out runs/small
"""

from extractlab.__main__ import main
from extractlab.runtime.job import as_job

if __name__ == "__main__":
    as_job("sweep")
    main()
