from cafcn_deploy.cli import main

main()
