"""`extractlab extract` as a job on a Ray cluster. It takes the same arguments: see docs/clusters.md.

ray submit cluster.yaml actors/extract.py -- --model model.pt --out runs/copy
ray job submit --working-dir . -- python actors/extract.py --model model.pt --out runs/copy
"""

from extractlab.__main__ import main
from extractlab.runtime.job import as_job

if __name__ == "__main__":
    as_job("extract", "--workers", "2")
    main()
