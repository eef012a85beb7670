from ray_jobs.cli import main

main()
