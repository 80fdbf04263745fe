from streamnb_kafka.cli.main import main

main()
