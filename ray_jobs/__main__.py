from ray_jobs.commands.cli import main

main()
