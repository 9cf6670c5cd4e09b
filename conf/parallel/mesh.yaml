scheme: mesh
