// The fuse dialect: the few operations that linalg lacks.
//
// The leading `index` arguments of a function are its symbols. Each carries
// `fuse.symbol = {hint, min, max}`: the range is a fact, the hint is a guess. The symbols of every
// affine map below are those arguments, in order.
irdl.dialect @fuse {
  // Reads a tensor at computed indices: result[i] = source[map(i, indices[i])]. This one operation
  // is every permute, reshape, slice, broadcast, flip and gather. Where a result of `guards` is
  // negative, nothing is read and the element is unspecified.
  irdl.operation @view {
    %source = irdl.base "!builtin.tensor"
    %indices = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %map = irdl.base "#builtin.affine_map"
    %guards = irdl.base "#builtin.affine_map"
    %shape = irdl.base "#builtin.affine_map"
    irdl.operands(source: %source, indices: variadic %indices)
    irdl.results(result: %result)
    irdl.attributes {"map" = %map, "guards" = %guards, "shape" = %shape}
  }

  // An i64 tensor of index arithmetic: result[i] = map(i).
  irdl.operation @index {
    %result = irdl.base "!builtin.tensor"
    %map = irdl.base "#builtin.affine_map"
    %shape = irdl.base "#builtin.affine_map"
    irdl.results(result: %result)
    irdl.attributes {"map" = %map, "shape" = %shape}
  }

  // Uniform f32 numbers in [0, 1): result[i] is number map(i) of the Philox stream that the i64
  // tensor `seed` keys.
  irdl.operation @random {
    %seed = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %map = irdl.base "#builtin.affine_map"
    %shape = irdl.base "#builtin.affine_map"
    irdl.operands(seed: %seed)
    irdl.results(result: %result)
    irdl.attributes {"map" = %map, "shape" = %shape}
  }

  // Inside a scalar body: gives `index` if it lies in [0, size). Otherwise it gives 0 and the kernel
  // reports an error.
  irdl.operation @checked_index {
    %i64 = irdl.is i64
    irdl.operands(index: %i64, size: %i64)
    irdl.results(result: %i64)
  }

  // An inclusive scan along `dimension`, of values or of values with their indices. The combiner is
  // associative and commutative, and `identity` holds its neutral element.
  irdl.operation @scan {
    %values = irdl.base "!builtin.tensor"
    %indices = irdl.base "!builtin.tensor"
    %dimension = irdl.base "#builtin.integer"
    %identity = irdl.base "#builtin.array"
    %combiner = irdl.region
    irdl.operands(values: %values, indices: optional %indices)
    irdl.results(scanned: %values, scanned_indices: optional %indices)
    irdl.attributes {"dimension" = %dimension, "identity" = %identity}
    irdl.regions(combiner: %combiner)
  }

  // Ends a combiner with its new state.
  irdl.operation @yield {
    %values = irdl.any
    %last = irdl.any  // apart from the others, so that an index can follow a value
    irdl.operands(values: variadic %values, last: %last)
  }

  // Deals the elements along `dimensions` into `parts` chunks of one length, filling up with
  // `identity`. The result has the other dimensions, then the part, then the place in the chunk.
  irdl.operation @chunks {
    %source = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %dimensions = irdl.base "#builtin.dense_array"
    %parts = irdl.base "#builtin.affine_map"
    %identity = irdl.any
    irdl.operands(source: %source)
    irdl.results(result: %result)
    irdl.attributes {"dimensions" = %dimensions, "parts" = %parts, "identity" = %identity}
  }

  // In a kernel: gives its operands back, and allows them to be computed piecewise. Evaluating the
  // reductions behind `states` on any pieces of a row, and folding the pieces with the combiner,
  // gives the same as evaluating them on the whole row. So dependent reductions take one sweep.
  irdl.operation @merge {
    %states = irdl.base "!builtin.tensor"
    %identity = irdl.base "#builtin.array"
    %combiner = irdl.region
    irdl.operands(states: variadic %states)
    irdl.results(merged: variadic %states)
    irdl.attributes {"identity" = %identity}
    irdl.regions(combiner: %combiner)
  }

  // In a kernel: result[i] = buffer[map(i, indices[i])], with `guards` as in fuse.view.
  irdl.operation @load {
    %buffer = irdl.base "!builtin.memref"
    %indices = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %map = irdl.base "#builtin.affine_map"
    %guards = irdl.base "#builtin.affine_map"
    irdl.operands(buffer: %buffer, indices: variadic %indices)
    irdl.results(result: %result)
    irdl.attributes {"map" = %map, "guards" = %guards}
  }

  // In a kernel: buffer[map(i)] = value[i], where no result of `guards` is negative. Every load of
  // the kernel sees the buffer as it was before.
  irdl.operation @store {
    %value = irdl.base "!builtin.tensor"
    %buffer = irdl.base "!builtin.memref"
    %map = irdl.base "#builtin.affine_map"
    %guards = irdl.base "#builtin.affine_map"
    irdl.operands(value: %value, buffer: %buffer)
    irdl.attributes {"map" = %map, "guards" = %guards}
  }

  // In a kernel: the first level of a reduction across the kernel's rows. The plan deals the rows
  // into parts, whose number is the symbol `parts`. Part p of element i is folded into
  // buffer[map(i, p)]. A later kernel combines the parts.
  irdl.operation @partial {
    %value = irdl.base "!builtin.tensor"
    %buffer = irdl.base "!builtin.memref"
    %map = irdl.base "#builtin.affine_map"
    %parts = irdl.base "#builtin.affine_map"
    %identity = irdl.base "#builtin.array"
    %combiner = irdl.region
    irdl.operands(value: %value, buffer: %buffer)
    irdl.attributes {"map" = %map, "parts" = %parts, "identity" = %identity}
    irdl.regions(combiner: %combiner)
  }
}
