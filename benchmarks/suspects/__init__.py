"""Right and wrong kernels, imitated in NumPy, on which the judge is tried. The tests take one seed of each."""

from suspects import chains, products, rowwise, solves

_FAMILIES = products, solves, rowwise, chains
RIGHT = [suspect for family in _FAMILIES for suspect in family.RIGHT]
WRONG = [suspect for family in _FAMILIES for suspect in family.WRONG]
