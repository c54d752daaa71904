"""`ProcessorThread`: a Trio loop for programs that are not Trio programs."""
