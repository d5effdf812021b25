"""`nybble quantize`: post-training quantization of a float checkpoint to 4 bits, one decoder block at a time.

job         The whole sequence, for a `recipe`. Start here.
source      The float model, and which of its matrices are quantized.
samples     The calibration set.
calibrator  Runs it through each block, in the float model and the quantized one side by side.
paired      The back end that does so, and quantizes each weight once its inputs are known, by `awq` and then `gptq`.
folding     Moves AWQ's scales into the norm or the matrix before.
writer      Names and packs the tensors, which `output` puts on disk.
"""
