# The kernel chooses whatever is not set.
{}
