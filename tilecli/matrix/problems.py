"""The problems that every routine becomes: a product, a solve from the left, a Cholesky factor and an inverse."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, Self, TypeVar

from tilecli.views import View
from tilecli_kernels.dtypes import DType

Diagonal = Literal["non-unit", "unit", "zero"]
ALL = slice(None)
# No extent that an engine sees is larger, so its kernels and libraries may count rows in 32 bits.
LONGEST = 1 << 30


def reversed_along(view: View, *axes: int) -> View:
    """Returns the same elements, numbered backwards along these axes."""
    strides, shift = list(view.strides), 0
    for axis in axes:
        shift += (view.shape[axis] - 1) * strides[axis]
        strides[axis] = -strides[axis]
    return view.laid_out(view.shape, tuple(strides), shift)


def diagonal_of(view: View) -> View:
    """Returns the diagonal of each matrix."""
    return view.laid_out(view.shape[:-1], (*view.strides[:-2], view.strides[-2] + view.strides[-1]))


def is_same(a: View | None, b: View) -> bool:
    """Tells whether two views are the same elements in the same places."""
    return a is not None and a.memory is b.memory and (a.offset, a.shape, a.strides) == (b.offset, b.shape, b.strides)


def runs_by_rows(view: View) -> bool:
    """Tells whether a matrix is row-major, so that neighbours in memory share a row."""
    rows, columns = view.shape[-2:]
    return columns > 1 and (rows == 1 or abs(view.strides[-1]) <= abs(view.strides[-2]))


class Factor(NamedTuple):
    """A factor says what matrix a view stands for. Unless it is general, only one triangle of the view may be read."""

    view: View
    conjugated: bool = False
    form: Literal["general", "triangular", "symmetric", "hermitian"] = "general"
    lower: bool = True
    diagonal: Diagonal = "non-unit"

    @property
    def transposed(self) -> "Factor":
        return Factor(self.view.transposed, self.conjugated, self.form, not self.lower, self.diagonal)

    @property
    def conjugate(self) -> "Factor":
        return self._replace(conjugated=not self.conjugated) if self.view.dtype.is_complex else self

    def over(self, view: View) -> "Factor":
        return Factor(view, self.conjugated, self.form, self.lower, self.diagonal)

    def block(self, rows: slice, columns: slice) -> "Factor":
        """Returns a block, which must lie on the diagonal or clear of it, and not in a triangle's empty half."""
        if self.form == "general" or rows == columns:
            return self.over(self.view[rows, columns])
        if (rows.start > columns.start) == self.lower:
            return Factor(self.view[rows, columns], self.conjugated)
        mirrored = Factor(self.view[columns, rows].transposed, self.conjugated)
        return mirrored.conjugate if self.form == "hermitian" else mirrored


class Product(NamedTuple):
    """out = alpha a b + beta c, summed in `working` and rounded once. Only `a` may be other than general.

    `upper` says what lies above out's diagonal: the product too; anything at all; c's elements, or zeros without a c;
    or the mirror image of the lower triangle. A `hermitian` result has a real diagonal and a conjugated mirror image.
    c may be out itself. With a zero beta its values take no part in the sum. A triangular `a` comes with no c.
    """

    a: Factor
    b: Factor
    out: View
    working: DType
    alpha: complex = 1
    beta: complex = 0
    c: View | None = None
    upper: Literal["product", "unused", "kept", "mirrored"] = "product"
    hermitian: bool = False
    saturate: bool = False

    @property
    def extents(self) -> tuple[int, int, int]:
        """The extents are M, N and K: the result's rows and columns, and the length of each sum."""
        return self.out.shape[-2], self.out.shape[-1], self.a.view.shape[-1]

    @property
    def multiplications(self) -> float:
        """This counts the useful multiplications, of which a triangle has half as many as a square."""
        halved = self.a.form == "triangular" or self.upper != "product"
        return self.out.size * self.extents[2] / (1 + halved)

    @property
    def is_bare(self) -> bool:
        """A bare product has no epilogue: it only sets or adds to an `out` of the working type, as BLAS does."""
        adds = self.beta == 0 or (self.beta == 1 and is_same(self.c, self.out))
        finishes = self.upper in ("kept", "mirrored") or self.hermitian or self.saturate
        return adds and not finishes and self.out.dtype == self.working and not self.out.swapped

    @property
    def is_rank_update(self) -> bool:
        """A rank update reads both factors from one matrix, as syrk and herk do."""
        return self.upper != "product" and is_same(self.a.view, self.b.view.transposed)

    @property
    def views(self) -> tuple[View, ...]:
        return (self.a.view, self.b.view, self.out, self.c) if self.c else (self.a.view, self.b.view, self.out)

    def over(self, a: View, b: View, out: View, c: View | None = None) -> Self:
        return type(self)(self.a.over(a), self.b.over(b), out, self.working, self.alpha, self.beta, c, *self[7:])

    def part(self, rows: slice, columns: slice, depth: slice) -> "Product":
        """Returns the product for a block of the result and a slice of K. A triangle has no block above it."""
        on_diagonal = rows == columns
        return self._replace(
            a=self.a.block(rows, depth),
            b=self.b.block(depth, columns),
            out=self.out[rows, columns],
            c=None if self.c is None else self.c[rows, columns],
            upper=self.upper if on_diagonal else "product",
            hermitian=self.hermitian and on_diagonal,
        )

    def bare(self, out: View, *, adding: bool = False) -> "Product":
        """Returns alpha a b without its epilogue, set or added to a matrix of the working type."""
        upper: Literal["product", "unused"] = "product" if self.upper == "product" else "unused"
        return Product(self.a, self.b, out, self.working, self.alpha, int(adding), out if adding else None, upper)

    @property
    def transposed(self) -> "Product | None":
        """This is the same work as out' = alpha b' a' + beta c', which only a general product can be."""
        if self.a.form != "general" or self.upper != "product":
            return None
        c = None if self.c is None else self.c.transposed
        return self._replace(a=self.b.transposed, b=self.a.transposed, out=self.out.transposed, c=c)

    def opposite(self) -> "Product":
        """Returns the other term of syr2k and her2k: alpha a b transposed, and conjugated if `hermitian`."""
        a, b = self.b.transposed, self.a.transposed
        if self.hermitian:
            return self._replace(a=a.conjugate, b=b.conjugate, alpha=self.alpha.conjugate())
        return self._replace(a=a, b=b)

    def as_lower(self) -> "Product":
        """An upper triangular system is a lower one with its rows and columns numbered backwards."""
        if self.a.form != "triangular" or self.a.lower:
            return self
        a, *others = self.views
        flipped = self.over(reversed_along(a, -2, -1), *(reversed_along(view, -2) for view in others))
        return flipped._replace(a=flipped.a._replace(lower=True))


class Solve(NamedTuple):
    """a x = alpha b for a triangular a. b may be x itself."""

    a: Factor
    b: View
    x: View
    working: DType
    alpha: complex = 1
    saturate: bool = False

    @property
    def extents(self) -> tuple[int, int, int]:
        return self.x.shape[-2], self.x.shape[-1], self.x.shape[-2]

    @property
    def multiplications(self) -> float:
        return self.x.size * self.extents[2] / 2

    @property
    def views(self) -> tuple[View, ...]:
        return self.a.view, self.b, self.x

    def over(self, a: View, b: View, x: View) -> Self:
        return type(self)(self.a.over(a), b, x, self.working, self.alpha, self.saturate)

    def as_lower(self) -> "Solve":
        """Returns the same solve with a lower triangle, as `Product.as_lower` does."""
        if self.a.lower:
            return self
        a = self.a._replace(view=reversed_along(self.a.view, -2, -1), lower=True)
        return self._replace(a=a, b=reversed_along(self.b, -2), x=reversed_along(self.x, -2))


class Cholesky(NamedTuple):
    """out = L, where L L' = a + jitter I, with zeros above the diagonal. a may be out itself.

    Only a's lower triangle counts, and only the real part of its diagonal.
    """

    a: View
    out: View
    working: DType
    jitter: float = 0.0

    @property
    def multiplications(self) -> float:
        rows, columns = self.out.shape[-2:]
        return self.out.size * columns * (1 / 2 - columns / (3 * rows))

    @property
    def views(self) -> tuple[View, ...]:
        return self.a, self.out

    def over(self, a: View, out: View) -> Self:
        return type(self)(a, out, self.working, self.jitter)


class Inverse(NamedTuple):
    """out = the inverse of a, with zeros above the diagonal.

    a is lower triangular with a stored diagonal, is not conjugated, and shares no element with out. Substitution makes
    only one of the residuals a X - I and X a - I small (Du Croz and Higham, 1992), and `left` asks for the second.
    """

    a: Factor
    out: View
    working: DType
    left: bool = False

    @property
    def multiplications(self) -> float:
        return self.out.size * self.out.shape[-1] / 6

    @property
    def views(self) -> tuple[View, ...]:
        return self.a.view, self.out

    def over(self, a: View, out: View) -> Self:
        return type(self)(self.a.over(a), out, self.working, self.left)

    def as_right(self) -> "Inverse":
        """Returns the same work as a X = I. Mirrored in its antidiagonal, a lower triangle is still one."""
        if not self.left:
            return self
        return self.over(*(reversed_along(view.transposed, -2, -1) for view in self.views))._replace(left=False)


class _HasViews(Protocol):
    """Every problem lists its views, and can be posed again over others."""

    @property
    def views(self) -> tuple[View, ...]: ...
    @property
    def over(self) -> Callable[..., Self]: ...


class _Problem(_HasViews, Protocol):
    """A product or a solve. Its views are the two factors, the result, and any c."""

    @property
    def a(self) -> Factor: ...
    @property
    def working(self) -> DType: ...
    @property
    def extents(self) -> tuple[int, int, int]: ...


Problem = TypeVar("Problem", bound=_Problem)
AnyProblem = TypeVar("AnyProblem", bound=_HasViews)


def with_factors(product: Product, change: Callable[[Factor], Factor]) -> Product:
    """Changes both factors' storage, and a matrix that serves as both only once."""
    if not product.is_rank_update:
        return product._replace(a=change(product.a), b=change(product.b))
    stored = change(Factor(product.a.view)).view
    return product._replace(a=product.a.over(stored), b=product.b.over(stored.transposed))
