"""Ridge regression and the reversed Cholesky factor."""

import pytest
import torch

from thinner.core.linalg import reversed_cholesky, ridge_solve


def test_a_ridge_for_each_row_is_added_to_a_copy_of_the_diagonal():
    gram = torch.tensor([[2.0, 1.0], [1.0, 2.0]], dtype=torch.float64)
    solution = ridge_solve(gram, torch.tensor([[5.0], [9.0]]), torch.tensor([1.0, 2.0]))
    torch.testing.assert_close(solution, torch.tensor([[1.0], [2.0]]))
    assert gram.diagonal().tolist() == [2, 2]


def test_the_ridge_rises_only_as_far_as_a_factor_needs():
    gram, rhs = torch.tensor([1.0, -0.05]).diag(), torch.ones(2, 1)
    torch.testing.assert_close(ridge_solve(gram, rhs, 0.001), torch.tensor([[1 / 1.1], [20.0]]))
    with pytest.raises(torch.linalg.LinAlgError):
        ridge_solve(gram, rhs)


def test_the_reversed_factor_is_upper_triangular_and_exists_for_a_singular_matrix():
    factor = reversed_cholesky(torch.tensor([[5.0, 6.0], [6.0, 9.0]]))
    torch.testing.assert_close(factor, torch.tensor([[1.0, 2.0], [0.0, 3.0]]))
    factor = reversed_cholesky(torch.ones(3, 3))
    torch.testing.assert_close(factor @ factor.T, torch.ones(3, 3), atol=0.03, rtol=0)
