"""The paper's objective, Eq. 8: the HC critic, Q = H(history) + C(state, action), and the H-regularizer."""
