"""Each optimizer's step as a linear map of the gradient."""
