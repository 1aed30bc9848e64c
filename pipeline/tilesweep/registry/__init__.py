"""DynKernel declarations, and the choice between them."""
