// The fuse dialect: the few operations that linalg lacks.
//
// The leading `index` arguments of a function are its symbols. Each carries
// `fuse.symbol = {hint, min, max}`: the range is a fact, the hint is a guess. The symbols of every
// affine map below are those arguments, in order, and then the function's `fuse.parameter`s.
//
// In a tiled kernel a tensor is a tile: it has the kernel's leading axes, each as far as the loops
// around it reach. The dimensions of maps stay positions in the whole kernel.
irdl.dialect @fuse {
  irdl.type @state  // what the reductions of one sweep have accumulated
  irdl.type @slot  // room for one value at each element of a row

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
  // associative and commutative, and `identity` holds its neutral element. With `parts`, the axis
  // is split into so many. In a sweep, the scan runs on from tile to tile: it starts from the
  // sweep's operand number `carry`, or with `chained` from what the earlier splits pass on.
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

  // Puts floats, none of them NaN, in ascending order along `dimension`.
  irdl.operation @sort {
    %keys = irdl.base "!builtin.tensor"
    %dimension = irdl.base "#builtin.integer"
    irdl.operands(keys: %keys)
    irdl.results(sorted: %keys)
    irdl.attributes {"dimension" = %dimension}
  }

  // A reduction by index: gives `destination`, with each values[i] folded into its element
  // map(i, indices[i]), unless a result of `guards` is negative. A combiner that yields its second
  // argument overwrites. Where the values meet in one element, a CPU takes them in their order.
  irdl.operation @scatter {
    %values = irdl.base "!builtin.tensor"
    %indices = irdl.base "!builtin.tensor"
    %destination = irdl.base "!builtin.tensor"
    %map = irdl.base "#builtin.affine_map"
    %guards = irdl.base "#builtin.affine_map"
    %identity = irdl.base "#builtin.array"
    %combiner = irdl.region
    irdl.operands(values: %values, indices: variadic %indices, destination: %destination)
    irdl.results(result: %destination)
    irdl.attributes {"map" = %map, "guards" = %guards, "identity" = %identity}
    irdl.regions(combiner: %combiner)
  }

  // Ends a combiner with its new state.
  irdl.operation @yield {
    %values = irdl.any
    %last = irdl.any  // apart from the others, so that an index can follow a value
    irdl.operands(values: variadic %values, last: %last)
  }

  // Splits the elements along `dimensions` into `parts` chunks of one length, filling up with
  // `identity`. The result has the other dimensions, then the chunk, then the place in the chunk.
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
  // With `parts`, the results have a last dimension of so many pieces, for a reduce to combine.
  irdl.operation @merge {
    %states = irdl.base "!builtin.tensor"
    %merged = irdl.base "!builtin.tensor"
    %identity = irdl.base "#builtin.array"
    %combiner = irdl.region
    irdl.operands(states: variadic %states)
    irdl.results(merged: variadic %merged)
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

  // In a kernel: a fuse.scatter into what the buffer holds. Two points can only meet in an element
  // if they agree along each axis that `map` has a stride for.
  irdl.operation @update {
    %value = irdl.base "!builtin.tensor"
    %indices = irdl.base "!builtin.tensor"
    %buffer = irdl.base "!builtin.memref"
    %map = irdl.base "#builtin.affine_map"
    %guards = irdl.base "#builtin.affine_map"
    %identity = irdl.base "#builtin.array"
    %combiner = irdl.region
    irdl.operands(value: %value, indices: variadic %indices, buffer: %buffer)
    irdl.attributes {"map" = %map, "guards" = %guards, "identity" = %identity}
    irdl.regions(combiner: %combiner)
  }

  // In a kernel: the first level of a reduction across the kernel's rows. The plan divides the rows
  // into groups, whose number is the symbol `parts`. Group p of element i is folded into
  // buffer[map(i, p)]. A later kernel combines the groups.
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

  // In a kernel: a number that the planner gives at each launch, such as "splits".
  irdl.operation @parameter {
    %index = irdl.is index
    %name = irdl.base "#builtin.string"
    irdl.results(value: %index)
    irdl.attributes {"name" = %name}
  }

  // Runs its body for each tile of `axes`, in any order. The body's arguments are the tile's
  // extents. Further attributes give the tile's shape: see `Loop` in mlirfuse/tiling.py.
  irdl.operation @parallel {
    %axes = irdl.base "#builtin.dense_array"
    %body = irdl.region
    irdl.attributes {"axes" = %axes}
    irdl.regions(body: %body)
  }

  // Runs its body for each tile of `axes` in turn, with attributes as for fuse.parallel. Each
  // thread of each split gets a state of its own. A sweep inside another runs in one thread.
  irdl.operation @sweep {
    %state = irdl.parametric @fuse::@state<>
    %axes = irdl.base "#builtin.dense_array"
    %body = irdl.region
    irdl.operands(carries: variadic %state)
    irdl.results(state: %state)
    irdl.attributes {"axes" = %axes}
    irdl.regions(body: %body)
  }

  // In a sweep: makes a result of linalg.reduce or fuse.merge the next value of the sweep's state,
  // into which that op's combiner folds each tile.
  irdl.operation @accumulate {
    %value = irdl.base "!builtin.tensor"
    irdl.operands(value: %value)
  }

  // Combines the states of a row over a `scope`: "lanes", "block", "cluster" or "grid". Over the
  // grid, `audience` says who gets what: "all" splits get the total, or just "one", or each gets
  // the "prefix" of the splits before it.
  irdl.operation @combine {
    %state = irdl.parametric @fuse::@state<>
    %scope = irdl.base "#builtin.string"
    irdl.operands(state: %state)
    irdl.results(combined: %state)
    irdl.attributes {"scope" = %scope}
  }

  // One value of a state, for each row of the tile.
  irdl.operation @result {
    %state = irdl.parametric @fuse::@state<>
    %value = irdl.base "!builtin.tensor"
    %position = irdl.base "#builtin.integer"
    irdl.operands(state: %state)
    irdl.results(value: %value)
    irdl.attributes {"position" = %position}
  }

  // Room in a `space`, which is "registers", "shared" or "cache", in which a value waits from one
  // sweep to a later one. If it is `sorted`, the later ones find the row as fuse.sort leaves it.
  irdl.operation @alloc {
    %slot = irdl.parametric @fuse::@slot<>
    %space = irdl.base "#builtin.string"
    irdl.results(slot: %slot)
    irdl.attributes {"space" = %space}
  }

  // In a sweep: keeps the tile in the slot.
  irdl.operation @put {
    %value = irdl.base "!builtin.tensor"
    %slot = irdl.parametric @fuse::@slot<>
    irdl.operands(value: %value, slot: %slot)
  }

  // In a sweep: what an earlier sweep put there for this tile.
  irdl.operation @get {
    %slot = irdl.parametric @fuse::@slot<>
    %value = irdl.base "!builtin.tensor"
    irdl.operands(slot: %slot)
    irdl.results(value: %value)
  }

  // The same tile, after a load or `outgoing` to a store, by way of a `space` in which it changes
  // its layout: lines `pitch` bytes apart in "shared" memory, for a transpose or for tensor cores,
  // or a product's operand that is copied to the "cache" with a `packing`. Without a pitch, "shared"
  // memory holds a block's private copy of what a `fuse.update` folds into.
  irdl.operation @stage {
    %tile = irdl.base "!builtin.tensor"
    %space = irdl.base "#builtin.string"
    irdl.operands(tile: %tile)
    irdl.results(staged: %tile)
    irdl.attributes {"space" = %space}
  }

  // In a host function: runs the calls in its body for each block of rows, in any order. `shape` has
  // the batches, rows and columns, and `band` how many columns before and after its own a row
  // needs. The five `symbols` are set to the block's batch, its first row and number of rows, and
  // its first column and number of columns. What the body allocates belongs to one block. If
  // `parts` is not zero, each batch deals its blocks out to so many parts, one thread runs a part's
  // blocks in order, and the first symbol counts the parts of all batches.
  irdl.operation @chain {
    %shape = irdl.base "#builtin.affine_map"
    %band = irdl.base "#builtin.affine_map"
    %symbols = irdl.base "#builtin.dense_array"
    %parts = irdl.base "#builtin.integer"
    %body = irdl.region
    irdl.attributes {"shape" = %shape, "band" = %band, "symbols" = %symbols, "parts" = %parts}
    irdl.regions(body: %body)
  }

  // Runs its body on the device. Its attributes give the geometry, the arguments and the sizes of
  // the workspaces: see `Launch` in mlirfuse/launch.py. Each op inside that needs memory has its
  // `offset` in them.
  irdl.operation @launch {
    %body = irdl.region
    irdl.regions(body: %body)
  }
}
