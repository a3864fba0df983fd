"""The recursions for a Cholesky factor and a triangle's inverse, on matrices that lie on the device.

Each block is read from the operand when it is first needed, so nothing is copied beforehand, and the host never waits.
"""

from tilecli.matrix import blocks, elements
from tilecli.matrix.engine import Engine
from tilecli.matrix.factoring import unblocked
from tilecli.matrix.problems import ALL, Cholesky, Factor, Inverse, Product, Solve, diagonal_of
from tilecli.views import View
from tilecli_kernels import ir
from tilecli_kernels.arithmetic import Number, parts
from tilecli_kernels.ir import Value

# A product with X22 is faster than a solve with A22, but multiplies X22's residual by T. The factors of smooth kernels
# with little jitter begin to fail LAPACK's test where T reaches several hundred.
_MOST_GROWTH = 32.0


def lower(view: View) -> Factor:
    """Returns the factor that stands for a view's lower triangle."""
    return Factor(view, form="triangular")


def cholesky(engine: Engine, problem: Cholesky) -> None:
    """Factors a batch into an `out` of the working type."""
    a, out = problem.views
    if engine.take_cholesky(problem):
        return None
    if a.shape[-1] <= engine.cholesky_leaf:
        return unblocked.cholesky(engine, problem)
    head = _factor_panel(engine, problem)
    if head.stop == a.shape[-1]:
        return None
    tail = slice(head.stop, None)
    l21, l22 = out[tail, head], out[tail, tail]
    blocks.multiply(engine, trailing_update(l21, a[tail, tail], l22))
    cholesky(engine, problem.over(l22, l22))
    return elements.clear(engine.device, out[head, tail])


def _factor_panel(engine: Engine, problem: Cholesky) -> slice:
    """Computes the first columns of L, and returns which they are."""
    (a, out), order = problem.views, problem.out.shape[-1]
    head = slice(0, min(order, engine.cholesky_panel))
    if engine.take_cholesky_panel(problem.over(a[ALL, head], out[ALL, head])):
        return head
    width = min(blocks.halves(order, engine.cholesky_leaf)[0].stop, max(engine.cholesky_panel, engine.cholesky_leaf))
    head, tail = slice(0, width), slice(width, order)
    cholesky(engine, problem.over(a[head, head], out[head, head]))
    blocks.solve(engine, panel_solve(out[head, head], a[tail, head], out[tail, head]))
    return head


def panel_solve(l11: View, a21: View, l21: View) -> Solve:
    """Poses L21 L11' = A21 as a solve from the left."""
    return Solve(lower(l11).conjugate, a21.transposed, l21.transposed, l21.dtype)


def trailing_update(l21: View, a22: View, schur: View) -> Product:
    """Poses the lower triangle of the Schur complement, A22 - L21 L21'."""
    return Product(Factor(l21), Factor(l21.transposed).conjugate, schur, l21.dtype, -1, 1, a22, "unused")


def invert(engine: Engine, problem: Inverse) -> None:
    """Inverts a batch of lower triangles into an `out` of the working type."""
    a, out = problem.views
    if engine.take_inverse(problem):
        return None
    if out.shape[-1] <= engine.inverse_leaf:
        return unblocked.invert(engine, problem)
    head, tail = blocks.halves(out.shape[-1], engine.inverse_leaf)
    for half in blocks.batched(*(problem.over(a[span, span], out[span, span]) for span in (head, tail))):
        invert(engine, half)
    room = elements.empty_like(engine.device, out[tail, head], problem.working)
    product, solve, x22 = inverse_steps(problem, head, tail, room)
    blocks.multiply(engine, product)
    if engine.careful:
        blocks.solve(engine, solve)
    else:
        _flag_growth(engine, product, solve)
        blocks.multiply(engine, Product(x22, Factor(solve.b), solve.x, problem.working, -1))  # X21 = -X22 T
    return elements.clear(engine.device, out[head, tail])


def inverse_steps(problem: Inverse, head: slice, tail: slice, room: View) -> tuple[Product, Solve, Factor]:
    """Poses T = A21 X11 and A22 X21 = -T, which join two inverted halves, and gives X22.

    A left inverse is the right inverse of the transpose, in which the halves change places.
    """
    a, x, t, first, rest = problem.a, lower(problem.out), room, head, tail
    if problem.left:
        a, x, t, first, rest = a.transposed, x.transposed, room.transposed, tail, head
    product = Product(x.block(first, first).transposed, a.block(rest, first).transposed, t.transposed, problem.working)
    return product, Solve(a.block(rest, rest), t, x.view[rest, first], problem.working, -1), x.block(rest, rest)


def _is_large(t: Number, a22: Number, x11: Number) -> list[Value]:
    precision = parts(t)[0].type
    size, row, column = (ir.at_least(abs(parts(x)[0]), abs(parts(x)[-1])).to(precision) for x in (t, a22, x11))
    return [(size > _MOST_GROWTH) & (size > row * column * _MOST_GROWTH)]


def _flag_growth(engine: Engine, product: Product, solve: Solve) -> None:
    """Asks for the careful try if T is large, other than by the scales of A's rows, which do no harm."""
    t, x11 = solve.b, product.a.view
    rows = diagonal_of(solve.a.view).rearranged((0, 1, None), t.shape)
    columns = diagonal_of(x11).rearranged((0, None, 1), t.shape)
    elements.detect(engine.device, _is_large, [t, rows, columns], engine.alarm.arm())


def gram(engine: Engine, x: View, out: View, saturate: bool) -> None:
    """Sets out to X' X, exactly Hermitian, for a lower triangle X with zeros stored above it."""
    product = gram_product(x, out, saturate)
    if x.shape[-1] <= engine.gram_leaf:
        return blocks.multiply(engine, product)
    total = blocks.accumulator(engine, product)
    _lower_gram(engine, product.bare(total))
    return blocks.finish(engine, product, total)


def gram_product(x: View, out: View, saturate: bool) -> Product:
    """Poses X' X as a rank update, which takes no notice of X's shape."""
    left = Factor(x.transposed).conjugate
    return Product(left, Factor(x), out, x.dtype, upper="mirrored", hermitian=x.dtype.is_complex, saturate=saturate)


def _lower_gram(engine: Engine, product: Product) -> None:
    """Leaves out the zeros, which are two thirds of the multiplications."""
    order = product.extents[0]
    if order <= engine.gram_leaf:
        return blocks.multiply(engine, product)
    if engine.take_gram(product):
        return None
    head, tail = blocks.halves(order, engine.gram_leaf)
    for half in blocks.batched(product.part(head, head, head), product.part(tail, tail, tail)):
        _lower_gram(engine, half)
    c11, c21 = product.part(head, head, tail), product.part(tail, head, tail)
    blocks.multiply(engine, c11.bare(c11.out, adding=True))  # C11 += X21' X21
    return blocks.multiply(engine, c21._replace(a=c21.a._replace(form="triangular", lower=False)))  # C21 = X22' X21
