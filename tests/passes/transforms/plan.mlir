// With room, weights are kept and collectives overlap.
// RUN: --insert-all-gathers --insert-reduce-scatters --plan
module attributes {fsdp.costs = {elements = 10, gather_seconds_per_byte = 0.008, reduce_seconds_per_byte = 0.008, lost_seconds_per_byte = 0.001}} {
  func.func @step(%m: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %sa = "fsdp.weight"() {fqn = "a", bytes = 100} : () -> !fsdp.shard
    %sb = "fsdp.weight"() {fqn = "b", bytes = 100} : () -> !fsdp.shard
    scf.for %i = %c0 to %m step %c1 {
      "fsdp.microbatch"(%i) : (index) -> ()
      "fsdp.forward"(%sa) {seconds = 1.0, peak = "10*N", live = "10*N", layer = "a"} : (!fsdp.shard) -> ()
      "fsdp.forward"(%sb) {seconds = 1.0, peak = "20*N", live = "20*N", layer = "b"} : (!fsdp.shard) -> ()
      "fsdp.loss"() {peak = "20*N", live = "20*N"} : () -> ()
      "fsdp.backward"(%sb, %sb) {seconds = 2.0, peak = "20*N + 100", live = "10*N", layer = "b", operandSegmentSizes = array<i32: 1, 1>} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%sa, %sa) {seconds = 2.0, peak = "10*N + 100", layer = "a", operandSegmentSizes = array<i32: 1, 1>} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}
// -----
// The least budget leaves no room to keep a.
// RUN: --insert-all-gathers --insert-reduce-scatters --plan
module attributes {fsdp.costs = {elements = 10, gather_seconds_per_byte = 0.008, reduce_seconds_per_byte = 0.008, budget = 400}} {
  func.func @step(%m: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %sa = "fsdp.weight"() {fqn = "a", bytes = 100} : () -> !fsdp.shard
    %sb = "fsdp.weight"() {fqn = "b", bytes = 100} : () -> !fsdp.shard
    scf.for %i = %c0 to %m step %c1 {
      "fsdp.microbatch"(%i) : (index) -> ()
      "fsdp.forward"(%sa) {seconds = 1.0, peak = "10*N", live = "10*N", layer = "a"} : (!fsdp.shard) -> ()
      "fsdp.forward"(%sb) {seconds = 1.0, peak = "20*N", live = "20*N", layer = "b"} : (!fsdp.shard) -> ()
      "fsdp.loss"() {peak = "20*N", live = "20*N"} : () -> ()
      "fsdp.backward"(%sb, %sb) {seconds = 2.0, peak = "20*N + 100", live = "10*N", layer = "b", operandSegmentSizes = array<i32: 1, 1>} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%sa, %sa) {seconds = 2.0, peak = "10*N + 100", layer = "a", operandSegmentSizes = array<i32: 1, 1>} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}
// -----
// Only a's gather is exposed, so only a is rounded, and not its norm.
// RUN: --bucket --insert-all-gathers --insert-reduce-scatters --plan
module attributes {fsdp.costs = {gather_seconds_per_byte = 0.008, reduce_seconds_per_byte = 0.001}} {
  func.func @step(%m: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %sa = "fsdp.weight"() {fqn = "a", bytes = 100, gather_dtype = "int8", code_bytes = 26, code_buffer = 39, code_seconds = 0.1} : () -> !fsdp.shard
    %sn = "fsdp.weight"() {fqn = "a.norm", bytes = 4} : () -> !fsdp.shard
    %sb = "fsdp.weight"() {fqn = "b", bytes = 100, gather_dtype = "int8", code_bytes = 26, code_buffer = 39, code_seconds = 0.1} : () -> !fsdp.shard
    scf.for %i = %c0 to %m step %c1 {
      "fsdp.microbatch"(%i) : (index) -> ()
      "fsdp.forward"(%sa, %sn) {seconds = 2.0, layer = "a"} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.forward"(%sb) {seconds = 2.0, layer = "b"} : (!fsdp.shard) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"(%sb, %sb) {seconds = 4.0, layer = "b", operandSegmentSizes = array<i32: 1, 1>} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%sa, %sn, %sa, %sn) {seconds = 4.0, layer = "a", operandSegmentSizes = array<i32: 2, 2>} : (!fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}
