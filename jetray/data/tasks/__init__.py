"""The datasource and datasink that Ray Data runs. Only this part of `jetray.data` imports Ray."""
