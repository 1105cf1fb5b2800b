"""`extractlab audit` as a job on a Ray cluster. It takes the same arguments: see docs/clusters.md.

ray submit cluster.yaml actors/audit.py -- --quick --out runs/demo
ray job submit --working-dir . -- python actors/audit.py --quick --out runs/demo
"""

from extractlab.__main__ import main
from extractlab.runtime.job import as_job

if __name__ == "__main__":
    as_job("audit")
    main()
