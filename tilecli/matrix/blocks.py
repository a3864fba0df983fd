"""Block algorithms on matrices that lie on the device. Each step offers the engine a simpler problem."""

from tilecli.matrix import elements
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import ALL, AnyProblem, Factor, Product, Solve, is_same, with_factors
from tilecli.views import View
from tilecli_kernels.dtypes import DType

# A triangle of more rows is finished in halves, so that most of it is read once and not as its own mirror image.
_FINISHED_WHOLE = 1024


def halves(order: int, leaf: int) -> tuple[slice, slice]:
    """Splits an order in two. The head is a leaf times a power of two, so it halves evenly all the way down."""
    head = leaf << ((order - 1) // leaf).bit_length() - 1
    return slice(0, head), slice(head, order)


def multiply(engine: Engine, product: Product) -> None:
    """Computes any product, by simplifying it until the engine takes it."""
    if engine.take_product(product):
        return
    a, device, dtype = product.a, engine.device, engine.factor_type(product)
    # A BLAS takes the bare product with its symmetric factor; a GPU kernel, the finished one with a general factor.
    if a.form in ("symmetric", "hermitian") and (product.is_bare or device.info.is_gpu):
        multiply(engine, product._replace(a=elements.filled(device, a, dtype or a.view.dtype)))
    elif not product.is_bare:
        total = accumulator(engine, product)
        multiply(engine, product.bare(total))
        finish(engine, product, total)
    elif dtype and not (has_type(a.view, dtype) and has_type(product.b.view, dtype)):
        multiply(engine, with_factors(product, lambda factor: as_type(engine, factor, dtype)))
    elif a.form == "triangular":
        _multiply_triangle(engine, product)
    elif product.upper == "unused" and product.extents[0] > engine.leaf:
        _multiply_into_triangle(engine, product)
    else:
        engine.gemm(product)


def has_type(view: View, dtype: DType) -> bool:
    """Tells whether a view holds this type, in the machine's byte order."""
    return view.dtype == dtype and not view.swapped


def as_type(engine: Engine, factor: Factor, dtype: DType) -> Factor:
    """Returns the factor, or a copy of it in this type."""
    return factor if has_type(factor.view, dtype) else elements.converted(engine.device, factor, dtype)


def _multiply_triangle(engine: Engine, product: Product) -> None:
    order = product.extents[0]
    if order <= engine.leaf:
        return engine.multiply_leaf(product)
    head, tail = halves(order, engine.leaf)
    first, rest = (head, tail) if product.a.lower else (tail, head)
    _multiply_both(engine, product.part(head, ALL, head), product.part(tail, ALL, tail))
    between = product.part(rest, ALL, first)
    return multiply(engine, between.bare(between.out, adding=True))  # C2 += A21 B1


def _multiply_into_triangle(engine: Engine, product: Product) -> None:
    head, tail = halves(product.extents[0], engine.leaf)
    _multiply_both(engine, product.part(head, head, ALL), product.part(tail, tail, ALL))
    multiply(engine, product.part(tail, head, ALL))


def _multiply_both(engine: Engine, first: Product, second: Product) -> None:
    for product in batched(first, second):
        multiply(engine, product)


def batched(first: AnyProblem, second: AnyProblem) -> list[AnyProblem]:
    """Joins equal halves into one batch, so that a whole level of a recursion is one call that fills the device."""
    stacked = [view for pair in zip(first.views, second.views, strict=True) if (view := _stacked(*pair))]
    return [first.over(*stacked)] if len(stacked) == len(first.views) else [first, second]


def _stacked(first: View, second: View) -> View | None:
    gap, batch = second.offset - first.offset, first.shape[0]
    if first.shape != second.shape or (batch > 1 and first.strides[0] != 2 * gap):
        return None
    return first.laid_out((2 * batch, *first.shape[1:]), (gap, *first.strides[1:]))


def accumulator(engine: Engine, product: Product) -> View:
    """Returns the matrix in which to sum a product before its epilogue: its own `out`, where that is safe."""
    out = product.out
    overwrites_c = is_same(product.c, out) or (product.upper == "mirrored" and product.beta != 0)
    if has_type(out, product.working) and not overwrites_c:
        return out
    return elements.empty_like(engine.device, out, product.working)


def finish(engine: Engine, product: Product, total: View) -> None:
    """Applies the product's epilogue to `total`, its alpha a b: adds c, fills the upper triangle and rounds."""
    order = product.extents[0]
    if product.is_bare and is_same(total, product.out):
        return None
    if product.upper == "product" or order <= _FINISHED_WHOLE or engine.device.info.is_gpu:
        return elements.finish(engine.device, product, total)
    head, tail = halves(order, _FINISHED_WHOLE)
    for rows, columns in ((head, head), (tail, tail), (tail, head)):
        finish(engine, product.part(rows, columns, ALL), total[rows, columns])
    kept = None if product.c is None else product.c[head, tail]
    return fill_above(engine, product, product.out[head, tail], product.out[tail, head], kept)


def fill_above(engine: Engine, product: Product, above: View, below: View, kept: View | None) -> None:
    """Fills a block above the diagonal, from the finished block opposite it or from c's."""
    if product.upper == "mirrored":
        elements.copy(engine.device, below.transposed, above, conjugate=product.hermitian)
    elif kept is not None:
        elements.copy(engine.device, kept, above, saturate=product.saturate)
    else:
        elements.clear(engine.device, above)


def solve(engine: Engine, problem: Solve) -> None:
    """Solves for one half of the unknowns, subtracts their part from the other half, and solves for that."""
    a, b, x, working, alpha, saturate = problem
    if saturate or not has_type(x, working):
        whole = elements.empty_like(engine.device, x, working)
        solve(engine, Solve(a, b, whole, working, alpha))
        return elements.copy(engine.device, whole, x, saturate=saturate)
    if engine.take_solve(problem):
        return None
    order = x.shape[-2]
    if order <= engine.leaf:
        if alpha != 1 or not is_same(b, x):
            elements.copy(engine.device, b, x, alpha)
        return engine.solve_leaf(Solve(a, x, x, working))
    head, tail = halves(order, engine.leaf)
    first, rest = (head, tail) if a.lower else (tail, head)
    known, unknown = x[first, ALL], x[rest, ALL]
    solve(engine, Solve(a.block(first, first), b[first, ALL], known, working, alpha))
    # X2 = alpha B2 - A21 X1
    multiply(engine, Product(a.block(rest, first), Factor(known), unknown, working, -1, alpha, b[rest, ALL]))
    return solve(engine, Solve(a.block(rest, rest), unknown, unknown, working))
