import sys

from vllm_toy.cli.main import main

sys.exit(main())
