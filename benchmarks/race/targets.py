"""The races of `make bench`, each as the arguments that would run it alone."""

_SHARDED = "floor fair fair-tuned fsdpc"
FAKE_WORLD = "--fake-world 8"
TARGETS = {
    "tight": "--workload tight --link slow --microbatches 8 --contenders floor fair expert fsdpc",
    "ragged": "--workload ragged --link slow --microbatches 8 --contenders fair fsdpc fsdpc-sft",
    "reference": f"--workload reference --link slow --contenders {_SHARDED} fsdp2 fsdpc-min "
    "fsdpc@fair --compile-time",
    "loopback": f"--workload reference --link loopback --contenders {_SHARDED} fsdp2",
    "microbatches": "--workload reference --link very-slow --microbatches 4 "
    f"--contenders {_SHARDED}",
    "lora": f"--workload lora --link slow --contenders {_SHARDED} fair-frozen-whole --compile-time",
    "long": f"--workload long --link slow --contenders {_SHARDED} fair-chunked --compile-time",
    "trainer": "--workload reference --link slow --microbatches 1 4 "
    "--contenders fsdpc fsdpc-trainer --times-only",
    "split": "--workload split --link slow --ranks 4 --contenders fair fair-tuned fsdpc "
    "--times-only",
    "host": "--workload tiny --layers 32 --batch 1 --seq 4 --link loopback --steps 60 "
    f"--contenders floor fair fsdpc fsdpc-cuda-path --times-only {FAKE_WORLD}",
}
SHARED = "--steps 5 --memory --json results/bench.json"
COLD_STARTS = ("fair", "fsdpc")  # each costs a minute or two, and the others compile the same
