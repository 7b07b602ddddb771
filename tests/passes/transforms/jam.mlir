// Two microbatches take turns in each layer. Around the loss, each runs alone.
// RUN: --bucket --jam
module attributes {fsdp.costs = {elements = 10, gather_seconds_per_byte = 0.008, reduce_seconds_per_byte = 0.008, microbatches = 2, most_jammed = 8}} {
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
// Each forward runs whole, where the script would notice anything else.
// RUN: --bucket --jam
module attributes {fsdp.costs = {elements = 10, gather_seconds_per_byte = 0.008, reduce_seconds_per_byte = 0.008, microbatches = 2, most_jammed = 8, jams_forward = false}} {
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
// The activations of two do not fit.
// RUN: --bucket --jam
module attributes {fsdp.costs = {elements = 10, gather_seconds_per_byte = 0.008, reduce_seconds_per_byte = 0.008, microbatches = 2, most_jammed = 8, budget = 450}} {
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
