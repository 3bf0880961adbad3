"""A model on a machine under a layout: the device, micro-batches, the passes and ZeRO."""
