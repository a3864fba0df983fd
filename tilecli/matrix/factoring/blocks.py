"""The recursions for a Cholesky factor and a triangle's inverse, on matrices that lie on the device.

Each block is read from the operand when it is first needed, so nothing is copied beforehand, and the host never waits.
"""

from tilecli.matrix import blocks, elements
from tilecli.matrix.engine import Engine
from tilecli.matrix.factoring import unblocked
from tilecli.matrix.problems import Cholesky, Factor, Inverse, Product, Solve
from tilecli.views import View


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
    head, tail = blocks.halves(a.shape[-1], engine.cholesky_leaf)
    l11, l21, l22 = out[head, head], out[tail, head], out[tail, tail]
    cholesky(engine, problem.over(a[head, head], l11))
    blocks.solve(engine, panel_solve(l11, a[tail, head], l21))
    blocks.multiply(engine, trailing_update(l21, a[tail, tail], l22))
    cholesky(engine, problem.over(l22, l22))
    return elements.clear(engine.device, out[head, tail])


def panel_solve(l11: View, a21: View, l21: View) -> Solve:
    """Poses L21 L11' = A21 as a solve from the left."""
    return Solve(lower(l11).conjugate, a21.transposed, l21.transposed, l21.dtype)


def trailing_update(l21: View, a22: View, schur: View) -> Product:
    """Poses the lower triangle of the Schur complement, A22 - L21 L21'."""
    return Product(Factor(l21), Factor(l21.transposed).conjugate, schur, l21.dtype, -1, 1, a22, "unused")


def times_triangle(a21: View, x11: View, t: View) -> Product:
    """Poses T = A21 X11 as a product with the triangle on the left."""
    return Product(lower(x11).transposed, Factor(a21.transposed), t.transposed, t.dtype)


def invert(engine: Engine, problem: Inverse) -> None:
    """Inverts a batch of lower triangles into an `out` of the working type."""
    a, out, working = problem
    if engine.take_inverse(problem):
        return None
    if out.shape[-1] <= engine.inverse_leaf:
        return unblocked.invert(engine, problem)
    head, tail = blocks.halves(out.shape[-1], engine.inverse_leaf)
    for half in blocks.batched(*(problem.over(a.view[span, span], out[span, span]) for span in (head, tail))):
        invert(engine, half)
    x11, x21, x22 = out[head, head], out[tail, head], out[tail, tail]
    t = elements.empty_like(engine.device, x21, working)
    blocks.multiply(engine, times_triangle(a.view[tail, head], x11, t))
    if engine.careful:
        blocks.solve(engine, Solve(a.block(tail, tail), t, x21, working, -1))  # A22 X21 = -T
    else:
        blocks.multiply(engine, Product(lower(x22), Factor(t), x21, working, -1))  # X21 = -X22 T
    return elements.clear(engine.device, out[head, tail])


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
    head, tail = blocks.halves(order, engine.gram_leaf)
    for half in blocks.batched(product.part(head, head, head), product.part(tail, tail, tail)):
        _lower_gram(engine, half)
    c11, c21 = product.part(head, head, tail), product.part(tail, head, tail)
    blocks.multiply(engine, c11.bare(c11.out, adding=True))  # C11 += X21' X21
    return blocks.multiply(engine, c21._replace(a=c21.a._replace(form="triangular", lower=False)))  # C21 = X22' X21
