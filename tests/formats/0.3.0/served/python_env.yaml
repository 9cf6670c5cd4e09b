python: 3.11.7
build_dependencies:
- pip==23.2.1
- setuptools==84.2.1
- wheel
dependencies:
- -r requirements.txt
