# The shape that the schema gives.
{}
