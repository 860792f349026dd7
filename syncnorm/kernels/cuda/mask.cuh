// A mask as the batch norm kernels read it: this header, then a bit per element in memory order.

struct MaskHeader {
    i64 count;    // of unmasked positions
    i64 example;  // offset of an unmasked element of channel 0
};
