"""The fsdp dialect and its passes. They are pure: IR and costs in, IR out, and no torch."""
