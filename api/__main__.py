"""python -m eagermesh"""

from eagermesh.deploy.cli import main

if __name__ == "__main__":
    main()
