"""Along a step: quadrature, optimizer update rules and the reverse sweep."""
