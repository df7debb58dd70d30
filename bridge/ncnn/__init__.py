"""The ncnn format: its layers, its .param and .bin files, and bridge's manifest beside them."""
