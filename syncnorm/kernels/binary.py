"""What a backend provides for binary weights.

The weights are `filters` dense runs of `size` values, in any order within a run, and are never empty.
`result` has the same order. Per filter, in float64:

    α = Σ|w|/size        e = Σ||w| − α| / (α·size), or 0 where that is not positive

The `kept` filters with the largest keys are copied. In the others w < 0 gives −α and the rest +α,
with α rounded to the weights' dtype first. A filter that is already ±α must give that α back exactly,
which is what makes packing lossless. float64 sums of narrower values do so unaided; for float64
weights α is corrected once by Σ(|w| − α)/size.

A filter's key is the bits of its score, whose lowest `filters.bit_length()` bits are replaced by
`filters` − index. So keys are distinct, and the lower index wins a tie. Where `step` is negative the
score is e. Otherwise it is e/−log u: the winners of that race are a draw without replacement with
probability ∝ e. With mix() the step of SplitMix64, and top() the high 16 bits of a weight as float32:

    salt = top(first weight)·2¹⁶ + top(last weight)
    u = ((mix(mix(mix(mix(seed) + step) + index) + salt) >> 12) + ½)/2⁵²

The salt sets apart layers that have the same seed, by something on which all ranks already agree.

A backend has a class `Kernels(dtype, result_dtype, filters, size, device)`, whose `quantize` takes a packed
`QUANTIZE`. `keys` is room for 2·`filters` int64 values, or 0 if all or none are kept.
"""

from syncnorm.kernels.record import Record

QUANTIZE = Record("Quantize", "filters size weight result keys kept seed step index_mask")
