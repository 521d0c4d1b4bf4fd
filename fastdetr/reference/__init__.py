"""Each op as its paper writes it, differentiated by autograd: the fallback, and the oracle for the faster versions.

Each module's `Inputs` lists the arguments that every version of its op takes, after the public function checked them.
"""
