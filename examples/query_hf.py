"""Queries the server of `deploy_hf.py` with NeMo's own client. Nothing here is tideloop's.

NO_VCS_VERSION=1 PYTHONPATH=.venv/nemo python examples/query_hf.py --prompt "The capital of France is"
"""

import argparse

from nemo_deploy.llm import NemoQueryLLMHF


def main() -> None:
    parser = argparse.ArgumentParser(description="Query a model on Triton.")
    parser.add_argument("-u", "--url", default="127.0.0.1:8000")
    parser.add_argument("-mn", "--model_name", default="llm")
    parser.add_argument("-p", "--prompt", required=True)
    parser.add_argument("-mol", "--max_output_len", type=int, default=32)
    args = parser.parse_args()

    client = NemoQueryLLMHF(url=args.url, model_name=args.model_name)
    response = client.query_llm(prompts=[args.prompt], max_length=args.max_output_len, top_k=1)
    print(response["choices"][0]["text"][0][0])


if __name__ == "__main__":
    main()
