"""From step records to a Run: quadrature along each step, the sweep through momentum, and the accounts."""
