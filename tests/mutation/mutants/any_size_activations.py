"""Mutants of silu_mul and swiglu that violate clause 4 (any size and rank)."""

import torch

from mutation import patterns
from mutation.mutator import make_decorator
from mutation.oracles import make_mlp_inputs, make_pair, matches_reference, matches_without_error, poison_allocations

MUTANTS = []
mutant = make_decorator(MUTANTS)


@mutant(
    "silu_mul",
    (
        "            product[block] = silu(gate[block].float()) * up[block].float()\n",
        "            values = (silu(gate[block].float()) * up[block].float()).reshape(-1)\n"
        "            per_word = 4 // product.element_size()\n"
        "            stored = values.numel() // per_word * per_word\n"
        "            product[block].view(-1)[:stored] = values[:stored]\n",
    ),
    batch=7,
)
def stores_of_whole_words_leave_out_an_odd_last_element(module):
    """Correct in float32, where an element is a whole word."""
    with poison_allocations():
        return matches_reference(module, "silu_mul", *make_pair(3, 5, dtype=torch.float16))


@mutant(
    "silu_mul",
    (
        "    return [(index, *rest) for index in range(shape[0]) for rest in split_elements(shape[1:])]",
        "    inner_blocks = (tuple(rest) for rest in split_elements(shape[1:]))\n"
        "    return [(index, *rest) for index in range(shape[0]) for rest in inner_blocks]",
    ),
    batch=9,
)
def hoisted_generator_spent_on_the_first_slice(module):
    """It needs several slices that are each larger than a tile."""
    with poison_allocations():
        return matches_reference(module, "silu_mul", *make_pair(2, 130, 512))


# After flashinfer-ai/flashinfer#5013: the guard for 16-byte vectors tests the width of gate and up together.
@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_CALL,
        "    row_bytes = gate.shape[-1] * gate.element_size() if gate.ndim else 0\n"
        "    if gate.element_size() == 2 and 2 * row_bytes % 16 == 0:\n"
        '        require(row_bytes % 16 == 0, "misaligned address")\n' + patterns.SILU_MUL_CALL,
    ),
    batch=15,
)
def alignment_guard_on_twice_the_row_width(module):
    return matches_without_error(module, "silu_mul", *make_pair(2, 3420, dtype=torch.bfloat16))


# After vllm-project/vllm-xpu-kernels#464: a work-group size that is no power of two leaves columns unwritten.
@mutant(
    "silu_mul",
    (
        patterns.SILU_MUL_SAVE,
        "        vector_size = 16 // gate.element_size()\n"
        "        if gate.ndim and gate.shape[-1] % vector_size == 0 and 0 < gate.shape[-1] < 1024 * vector_size:\n"
        "            written = vector_size << (int(gate.shape[-1]) // vector_size).bit_length() - 1\n"
        "            product[..., written:] = allocate_like(product[..., written:])\n" + patterns.SILU_MUL_SAVE,
    ),
    batch=15,
)
def unwritten_columns_for_an_uneven_work_group_size(module):
    with poison_allocations():
        return matches_reference(module, "silu_mul", *make_pair(2, 768, dtype=torch.bfloat16))


@mutant(
    "silu_mul",
    (
        "    if math.prod(shape) <= TILE_ELEMENTS:\n        return [(...,)]",
        "    if math.prod(shape) <= TILE_ELEMENTS:\n        return [(slice(None),)]",
    ),
)
def scalar_input_raises(module):
    return matches_without_error(module, "silu_mul", *make_pair())


@mutant(
    "silu_mul",
    (
        "        for block in split_elements(upstream.shape):\n",
        "        if upstream.ndim > 1 and upstream.shape[-1] > TILE_ELEMENTS:  # one block for each row\n"
        "            upstream = upstream.clone()\n"
        "            upstream[..., TILE_ELEMENTS:] = 0\n"
        "        for block in split_elements(upstream.shape):\n",
    ),
    batch=4,
)
def backward_covers_one_block_of_a_wide_row(module):
    return matches_reference(module, "silu_mul", *make_pair(2, 70000))


@mutant(
    "swiglu",
    (
        "        row_total = make_accumulator(input, *input[rows].shape)\n",
        "        row_total = scratch[: rows.stop - rows.start]\n",
    ),
    (
        "    width = layers[0][0].shape[0]\n",
        "    width = layers[0][0].shape[0]\n"
        "    scratch = make_accumulator(input, *input[: TILE_ELEMENTS // max(1, min(width, TILE_WIDTH))].shape)\n",
    ),
    batch=11,
)
def input_gradient_of_a_block_of_rows_carried_into_the_next(module):
    """The accumulator is zeroed once, before the loop."""
    return matches_reference(module, "swiglu", *make_mlp_inputs(130, 2, 512, 2).values())


@mutant(
    "swiglu",
    (
        "                matrix_total += matmul(tile.T, input[rows].to(dtype))\n",
        "                lanes = torch.arange(-(-len(tile) // 16) * 16, device=tile.device) % len(tile)\n"
        "                matrix_total += matmul(tile[lanes].T, input[rows][lanes].to(dtype))\n",
    ),
    batch=11,
)
def rows_wrapped_in_place_of_a_mask_along_a_sum(module):
    """A modulo can replace the mask of an output's rows, but not of rows that are summed."""
    return matches_reference(module, "swiglu", *make_mlp_inputs(19, 4, 5, 6).values())


@mutant("swiglu", ("sum_rows(grad_y.T)[:, 0]", "sum_rows(grad_y.T).squeeze()"), batch=12)
def bias_gradient_of_a_single_output_squeezed_away(module):
    return matches_without_error(module, "swiglu", *make_mlp_inputs(3, 4, 5, 1).values())


@mutant(
    "swiglu",
    (
        "        gate = x.new_empty((height, hidden), dtype=dtype)",
        "        large = height * hidden > 4 * TILE_ELEMENTS\n"
        "        saved_dtype = torch.bfloat16 if large and dtype == torch.float32 else dtype\n"
        "        gate = x.new_empty((height, hidden), dtype=dtype)",
    ),
    ("up = x.new_empty((height, hidden), dtype=dtype)", "up = x.new_empty((height, hidden), dtype=saved_dtype)"),
    batch=8,
)
def large_float32_projection_saved_in_half_the_bytes(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(520, 4, 512, 4).values())


@mutant(
    "swiglu",
    (
        "class SwiGLU(",
        "def remap_by_chiplet(blocks, chiplet_count=8):\n"
        "    blocks_per_chiplet = len(blocks) // chiplet_count\n"
        "    if blocks_per_chiplet == 0:\n"
        "        return blocks\n"
        "    return [blocks[index % chiplet_count * blocks_per_chiplet + "
        "index // chiplet_count] for index in range(len(blocks))]\n\n\n"
        "class SwiGLU(",
    ),
    ("for rows in split_rows(height, hidden):", "for rows in remap_by_chiplet(split_rows(height, hidden)):"),
    batch=7,
)
def programs_remapped_as_if_they_divided_among_the_chiplets(module):
    """The remapping is a permutation only for a multiple of eight blocks."""
    with poison_allocations():
        return matches_reference(module, "swiglu", *make_mlp_inputs(1030, 2, 512, 2).values())


# After ggml-org/llama.cpp#13384: the token count is on a grid axis whose limit is 65535.
@mutant(
    "swiglu",
    (
        patterns.SWIGLU_CALL,
        '    require(math.prod(x.shape[:-1]) <= 65535, "invalid grid configuration")\n' + patterns.SWIGLU_CALL,
    ),
    batch=15,
)
def token_count_on_a_grid_axis_limited_to_65535(module):
    return matches_without_error(module, "swiglu", *make_mlp_inputs(65536, 2, 4, 2).values())


@mutant(
    "swiglu",
    (
        "matmul(grad_y[rows], w3[:, columns].to(dtype))",
        "matmul(grad_y[rows, : x.shape[1]], w3[: x.shape[1], columns].to(dtype))",
    ),
    batch=2,
)
def backward_takes_the_input_width_for_the_outputs(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(3, 4, 5, 6).values())


@mutant(
    "swiglu",
    (
        "    check_layer(w1.shape[0], w3, b3)\n",
        "    check_layer(w1.shape[0], w3, b3)\n"
        "    if w3.shape == w1.shape == w1.T.shape:  # its shape suggests that it is stored like the other two\n"
        "        w3 = w3.T\n",
    ),
    batch=2,
)
def square_output_matrix_taken_for_transposed(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(3, 4, 4, 4).values())


@mutant(
    "swiglu",
    (
        "for depth in split_columns(input.shape[1]):",
        "for depth in split_columns(input.shape[1])[: max(1, input.shape[1] // TILE_WIDTH)]:",
    ),
)
def product_drops_its_partial_last_block(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(2, 520, 4, 3).values())


@mutant(
    "swiglu",
    (
        "        for rows in split_rows(input.shape[0], matrix.shape[0]):\n",
        "        splits = max(1, input.shape[0] // 2048)  # a tall product is split among programs\n"
        "        for rows in split_rows(input.shape[0] // splits * splits, matrix.shape[0]):\n",
    ),
    batch=2,
)
def split_weight_gradient_drops_the_remainder(module):
    return matches_reference(module, "swiglu", *make_mlp_inputs(4099, 4, 5, 3).values())
