"""Makes a job's two columns: fsdpc's plan, and FSDP2's schedule."""
