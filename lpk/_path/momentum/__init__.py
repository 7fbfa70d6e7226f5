"""Following each gradient through the optimizer's momentum."""
