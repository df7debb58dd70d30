"""The TOSA 1.0 graph, its operator table, its checks and its encodings. Nothing here reads or builds a hub graph."""
