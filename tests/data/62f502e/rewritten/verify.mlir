module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 1 : i64, gather_latency = 1.000000e-05 : f64, gather_scratch = 1.000000e+00 : f64, gather_seconds_per_byte = 8.000000e-03 : f64, goal = "bytes", gradients = 0 : i64, holding = false, margin = 0.000000e+00 : f64, microbatches = 4 : i64, optimizer = 0 : i64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_scratch = 1.000000e+00 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64, shards = 0 : i64, sync = true}, fsdp.forecast = {activations = 300 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 200 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 850 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "l0"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "l1"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "l0", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "l1", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.all_gather"(%3) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
    %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%7) {layer = "l0", live = 100 : i64, peak = 100 : i64, seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
    %8 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
    %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%9) {layer = "l1", live = 200 : i64, peak = 200 : i64, seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = 200 : i64, peak = 200 : i64, seconds = 0.000000e+00 : f64} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "l1", live = 100 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = 300 : i64, seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %10 = "fsdp.reduce_scatter"(%3) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
    %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "l0", live = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = 200 : i64, seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
    %13:2 = scf.for %arg1 = %c1 to %4 step %c1 iter_args(%arg2 = %11, %arg3 = %12) -> (!fsdp.whole, !fsdp.reducing) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "l0", live = 100 : i64, peak = 100 : i64, seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%arg2) : (!fsdp.whole) -> ()
      %18 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.forward"(%9) {layer = "l1", live = 200 : i64, peak = 200 : i64, seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.wait"(%arg3) : (!fsdp.reducing) -> ()
      "fsdp.loss"() {live = 200 : i64, peak = 200 : i64, seconds = 0.000000e+00 : f64} : () -> ()
      "fsdp.backward"(%9, %3) {layer = "l1", live = 100 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = 300 : i64, seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %19 = "fsdp.reduce_scatter"(%3) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      %20 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%20, %2) {layer = "l0", live = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = 200 : i64, seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %21 = "fsdp.reduce_scatter"(%2) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%19) : (!fsdp.reducing) -> ()
      scf.yield %20, %21 : !fsdp.whole, !fsdp.reducing
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%13#0) {layer = "l0", live = 100 : i64, peak = 100 : i64, seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%13#0) : (!fsdp.whole) -> ()
    %14 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
    "fsdp.forward"(%9) {layer = "l1", live = 200 : i64, peak = 200 : i64, seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.wait"(%13#1) : (!fsdp.reducing) -> ()
    "fsdp.loss"() {live = 200 : i64, peak = 200 : i64, seconds = 0.000000e+00 : f64} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "l1", live = 100 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = 300 : i64, seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
    %15 = "fsdp.reduce_scatter"(%3) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
    %16 = "fsdp.wait"(%14) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%16, %2) {layer = "l0", live = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = 200 : i64, seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%16) : (!fsdp.whole) -> ()
    %17 = "fsdp.reduce_scatter"(%2) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    return
  }
}
