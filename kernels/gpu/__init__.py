"""The Triton back end, for NVIDIA GPUs from Ampere on."""
