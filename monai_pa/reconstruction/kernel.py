"""The inner loop of delay-and-sum. All wavelengths have the same delays, so they are summed as one SIMD vector."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

LANE_COUNT = 32  # channels that are contiguous in a trace sample and in a pixel
NARROW_LANE_COUNT = 8  # the alternative for few channels: one AVX2 register
GROUP_SIZE = 8  # detectors that are accumulated in registers before a pixel is stored
TILE_SIZE = 32  # the side of a pixel tile that fits into the CPU cache together with its samples

_ZERO, _ONE = np.float32(0), np.float32(1)  # Python floats would make Numba compute in 64 bits
_MIN_LAYER_SAMPLES = np.float32(0.01)  # a thinner layer has negligible refraction, and is unsafe as a divisor


@intrinsic(prefer_literal=True)
def _accumulate_group(
    _typing: Any, image: Any, pixel: Any, traces: Any, rows: Any, weights: Any, column: Any, lanes: Any
) -> Any:
    """``image[pixel] += weights[tap, i, column] * traces[rows[i, column] + tap]``, for detectors i and taps 0 and 1.

    This is LLVM IR because Numba's vectoriser would check for aliasing at every pixel. ``lanes`` must be a constant.
    """
    lane_count = lanes.literal_value

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        image, traces, rows, weights = (
            context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (0, 2, 3, 4)
        )
        pixel, column = arguments[1], arguments[5]
        vector_type, flags = ir.VectorType(ir.FloatType(), lane_count), ("contract",)
        broadcast_mask = ir.Constant(ir.VectorType(ir.IntType(32), lane_count), None)

        def get_pointer(data: Any, row: Any) -> Any:
            element = builder.gep(data, [builder.mul(row, row.type(lane_count))])
            return builder.bitcast(element, vector_type.as_pointer())

        def broadcast_scalar(value: Any) -> Any:
            lanes = builder.insert_element(vector_type(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(lanes, lanes, broadcast_mask)

        sums = [builder.load(get_pointer(image, pixel), align=4), vector_type(None)]
        for detector in range(GROUP_SIZE):
            offset = builder.add(column, column.type(detector * TILE_SIZE))
            row = builder.sext(builder.load(builder.gep(rows, [offset])), pixel.type)
            for tap in range(2):
                weight_offset = builder.add(offset, column.type(tap * GROUP_SIZE * TILE_SIZE))
                weight = builder.load(builder.gep(weights, [weight_offset]))
                sample = builder.load(get_pointer(traces, builder.add(row, row.type(tap))), align=4)
                product = builder.fmul(sample, broadcast_scalar(weight), "", flags)
                sums[tap] = builder.fadd(sums[tap], product, "", flags)
        builder.store(builder.fadd(*sums), get_pointer(image, pixel), align=4)

    return numba.void(image, numba.intp, traces, rows, weights, numba.intp, lanes), generate_code


@numba.njit(fastmath=True, error_model="numpy", inline="always")
def _compute_refracted_path(lateral: np.float32, fast: np.float32, slow: np.float32, ratio: np.float32) -> np.float32:
    """Return the minimum-time path through layers of thickness ``fast`` and ``slow``, as a length in the fast one.

    ``ratio`` is the ratio of their speeds. Newton's method solves Snell's law for the ray's slope in the fast layer.
    """
    slope, contrast = lateral / (fast + slow), ratio * ratio - _ONE
    for _ in range(3):
        scale = _ONE / np.sqrt(ratio * ratio + contrast * slope * slope)
        slope += (lateral - slope * (fast + slow * scale)) / (fast + slow * ratio * ratio * scale * scale * scale)
    slow_lateral = lateral - fast * slope
    return fast * np.sqrt(_ONE + slope * slope) + ratio * np.sqrt(slow * slow + slow_lateral * slow_lateral)


@numba.njit(nogil=True, fastmath=True, error_model="numpy", cache=True)
def back_project(
    image: np.ndarray,
    traces: np.ndarray,
    detectors: np.ndarray,
    depth: np.ndarray,
    x: np.ndarray,
    start: np.float32,
    membrane: np.float32,
    speed_ratio: np.float32,
    f_number: np.float32,
) -> None:
    """Accumulate (detector, sample, lane) ``traces`` into a (depth, x, lane) ``image``, of either lane count.

    Lengths are in samples. ``detectors`` is (a multiple of GROUP_SIZE, 3): depth, x and distance from the plane. A
    trace's first sample and last two must be zero, since out-of-range delays are clamped to them. Above the depth
    ``membrane``, travel times are multiplied by ``speed_ratio``.
    """
    sample_count, is_narrow = traces.shape[1], traces.shape[2] == NARROW_LANE_COUNT
    max_delay = np.float32(sample_count - 2)
    rows, weights = np.empty((GROUP_SIZE, TILE_SIZE), np.int32), np.empty((2, GROUP_SIZE, TILE_SIZE), np.float32)
    tile_x = np.zeros(TILE_SIZE, np.float32)

    def set_delay(slot: int, detector: int, column: int, path: np.float32) -> None:
        delay = min(max(path - start, _ZERO), max_delay)
        rows[slot, column] = np.int32(detector * sample_count) + np.int32(delay)
        fraction = delay - np.floor(delay)
        weights[0, slot, column], weights[1, slot, column] = _ONE - fraction, fraction

    for left in range(0, len(x), TILE_SIZE):
        width = min(TILE_SIZE, len(x) - left)
        for column in range(width):
            tile_x[column] = x[left + column]
        for group_start in range(0, len(detectors), GROUP_SIZE):
            for row in range(len(depth)):
                for slot in range(GROUP_SIZE):
                    detector = group_start + slot
                    dz, dy = depth[row] - detectors[detector, 0], detectors[detector, 2]
                    dzy_squared, detector_x = dz * dz + dy * dy, detectors[detector, 1]
                    upper, lower = min(depth[row], detectors[detector, 0]), max(depth[row], detectors[detector, 0])
                    if upper < membrane - _MIN_LAYER_SAMPLES and membrane + _MIN_LAYER_SAMPLES < lower:
                        fluid, tissue = membrane - upper, lower - membrane
                        fast, slow = (tissue, fluid) if speed_ratio > 1 else (fluid, tissue)
                        ratio, scale = max(speed_ratio, _ONE / speed_ratio), min(speed_ratio, _ONE)
                        for column in range(width):
                            dx = tile_x[column] - detector_x
                            path = _compute_refracted_path(np.sqrt(dx * dx + dy * dy), fast, slow, ratio)
                            set_delay(slot, detector, column, scale * path)
                    else:
                        scale = speed_ratio if upper + lower < membrane + membrane else _ONE
                        for column in range(width):
                            dx = tile_x[column] - detector_x
                            set_delay(slot, detector, column, scale * np.sqrt(dzy_squared + dx * dx))
                    if f_number > 0:
                        inverse_half_aperture = (f_number + f_number) / max(abs(dz), _ONE)
                        for column in range(width):
                            position = (tile_x[column] - detector_x) * inverse_half_aperture
                            taper = max(_ONE - position * position, _ZERO)  # Welch window
                            weights[0, slot, column] *= taper
                            weights[1, slot, column] *= taper
                for column in range(width):
                    pixel = row * len(x) + left + column
                    if is_narrow:
                        _accumulate_group(image, pixel, traces, rows, weights, column, NARROW_LANE_COUNT)  # type: ignore[call-arg]
                    else:
                        _accumulate_group(image, pixel, traces, rows, weights, column, LANE_COUNT)  # type: ignore[call-arg]
